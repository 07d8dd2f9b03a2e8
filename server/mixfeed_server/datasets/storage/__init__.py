"""Where users' files lie: on disks and in object stores, under the data roots."""
