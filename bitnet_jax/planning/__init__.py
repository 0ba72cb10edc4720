"""`plan`: the config that makes the best of some minutes on this device."""
