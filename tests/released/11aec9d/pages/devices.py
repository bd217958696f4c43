import llamaaddon

report = llamaaddon.probe()
for device in report["devices"]:
    print(device["name"], device["kind"], device["backend"], device["free"], device["total"])
print(report["backends"]["cuda"])

path = llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
async with llamaaddon.AddonModel(path) as model:
    print(model.getOffloadedLayers())

from llamaaddon.devices import choose_gpu_layers, estimate_memory

layers = choose_gpu_layers(path, {}, {"contextSize": 4096})
estimate = estimate_memory(path, {"gpuLayers": layers}, {"contextSize": 4096})
print(estimate["fits"], estimate["devices"]["CPU"])
