"""The plugin for RL Zoo. No other part of the package touches the insides of the Zoo."""
