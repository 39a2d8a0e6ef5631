"""Methods that adapt by telling one shared policy which task it is on."""
