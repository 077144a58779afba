"""The options, the rules, and the collector that turns their faults into findings."""
