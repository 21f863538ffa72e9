"""What happens before what, and who waits for whom, across keys and the device."""
