defaults: base/math.yaml
model: {name: meta-llama/Llama-3.2-1B-Instruct}
generation: {temperature: 0.6}
