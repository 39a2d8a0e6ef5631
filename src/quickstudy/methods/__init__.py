"""The published algorithms, a file each. Read `ppo` and `meta/maml` first.

`options` has the options that they share, and `presets` has tuned values for some environments.
The other files beside `ppo` are the parts of policy-gradient methods.
"""
