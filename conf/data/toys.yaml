# Amazon Toys and Games reviews (McAuley lab), as prepared for S3-Rec (Zhou et al., CIKM 2020).
defaults: [sequences]

ties: file
repeats: mask
source:
  name: toys
  url: https://raw.githubusercontent.com/aHuiWang/CIKM2020-S3Rec/49a890dcb516c9ed3126564495234ea74d5cd566/data/Toys_and_Games.txt
  sha256: 176c680c688d497598c4a89a03b402c0fe78d795e5db335c2e78dd5f2d778a3f
