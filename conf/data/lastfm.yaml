# Last.fm artists (HetRec 2011), as prepared for S3-Rec (Zhou et al., CIKM 2020).
defaults: [sequences]

ties: file
repeats: mask
source:
  name: lastfm
  url: https://raw.githubusercontent.com/aHuiWang/CIKM2020-S3Rec/49a890dcb516c9ed3126564495234ea74d5cd566/data/LastFM.txt
  sha256: 9ded486adb5b0fe9dc761950afa0a9a05e93ff018992e0c52bf11afec529f802
