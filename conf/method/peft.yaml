# Any other PEFT type: method=peft method.args.peft_type=HRA method.args.r=8. Tune its rate with lr=auto.
_target_: lexp.methods.adapter.Peft
args:
  peft_type: ???
rates: {adam: 1.0e-3, sgd: 0.1}
