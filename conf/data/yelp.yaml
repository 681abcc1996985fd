# Yelp reviews, as prepared for S3-Rec (Zhou et al., CIKM 2020).
defaults: [sequences]

ties: file
repeats: mask
source:
  name: yelp
  url: https://raw.githubusercontent.com/aHuiWang/CIKM2020-S3Rec/49a890dcb516c9ed3126564495234ea74d5cd566/data/Yelp.txt
  sha256: 724b219106b81dd2349027da997334ddb6da9fe2f152ad6e0d97a93170f7caed
