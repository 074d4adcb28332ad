"""Forward passes over packs: texts laid end to end, with no padding."""
