"""The steps of PPO, which `trl.experimental.ppo` runs."""
