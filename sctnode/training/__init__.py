"""Pairs, simulation, augmentation and the trainer."""
