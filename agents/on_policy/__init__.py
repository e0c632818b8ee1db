"""Agents that learn from fresh rollouts. Most build on `agents/ppo.py`."""
