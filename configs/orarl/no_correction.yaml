# @package _global_
# The kept rows train with the advantages that they had before the selection.
algorithm:
  adv_estimator: orarl
  orarl:
    console:
      brief: true
    correct: false
