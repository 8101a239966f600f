"""Rewards that a model gives: curiosity, random network distillation and imitation."""
