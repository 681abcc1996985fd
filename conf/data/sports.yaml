# Amazon Sports and Outdoors reviews (McAuley lab), as prepared for S3-Rec (Zhou et al., CIKM 2020).
defaults: [sequences]

ties: file
repeats: mask
source:
  name: sports
  url: https://raw.githubusercontent.com/aHuiWang/CIKM2020-S3Rec/49a890dcb516c9ed3126564495234ea74d5cd566/data/Sports_and_Outdoors.txt
  sha256: 2a095e0648872beb9982408958290f5d655db5be2911c3756b5446de9f0b8de2
