# Chosen for the device; never a setting that rounds updates away.
dtype: auto
