"""Find out which GPUs can be used, why the others cannot, and how much of a model they would hold."""

import llamaaddon
from llamaaddon.devices import choose_gpu_layers, estimate_memory

MIB = 2**20

print("GPU type:", llamaaddon.getGpuType() or "none")
print("VRAM:", llamaaddon.getGpuVramInfo())

report = llamaaddon.probe()
for device in report["devices"]:
    print(f"{device['name']}: {device['description']}, {device['free'] // MIB} MiB free")
for name, backend in report["backends"].items():
    print(f"{name}: {backend['status']}  {backend['detail']}")

path = llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
layers = choose_gpu_layers(path, {}, {"contextSize": 2048})
estimate = estimate_memory(path, {"gpuLayers": layers}, {"contextSize": 2048})
print(f"{layers} of {estimate['layers']} layers can be offloaded")
for name, use in estimate["devices"].items():
    print(f"{name} would need {use['total'] // MIB} MiB")
