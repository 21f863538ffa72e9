"""Who waits for whom, across keys and the device."""
