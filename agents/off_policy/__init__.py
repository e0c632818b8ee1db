"""Agents that learn from replay. Most build on `agents/sac.py` or `agents/dqn.py`."""
