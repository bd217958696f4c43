import llamaaddon

print(llamaaddon.probe()["kernels"])  # which ones this CPU gets, and why
