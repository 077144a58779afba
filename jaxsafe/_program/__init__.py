"""What a program is: its traced passes, their flat IR, and the lines that they came from.

Nothing here knows a rule or a setting.
"""
