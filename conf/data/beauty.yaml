# Amazon Beauty reviews (McAuley lab), as prepared for S3-Rec (Zhou et al., CIKM 2020).
defaults: [sequences]

ties: file
repeats: mask
source:
  name: beauty
  url: https://raw.githubusercontent.com/aHuiWang/CIKM2020-S3Rec/49a890dcb516c9ed3126564495234ea74d5cd566/data/Beauty.txt
  sha256: 226cce9c3105299ca0db9615d7d3fb32b3175e90da43100ae352599f0f0107b8
