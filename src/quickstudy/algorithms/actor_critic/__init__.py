"""Methods that learn a critic beside the policy: PPO, TRPO, A2C and RL²."""
