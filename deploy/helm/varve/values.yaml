controller:
  enabled: true
