// What the pages share: a device, a canvas that shows a buffer of RGBA bytes, and the loop over frames.

const [canvas, status] = ["canvas", "#status"].map((each) => document.querySelector(each));

// `exported` is a module from `cubec export`, and the canvas gets about `area` pixels. `setUp` gives the function that
// records one frame's launches in a pass, and returns the text for the status line.
export function animate(exported, area, setUp) {
    run(exported, area, setUp).catch((error) => (status.textContent = error.message));
}

async function run({ load, requiredFeatures, upload }, area, setUp) {
    const adapter = await navigator.gpu?.requestAdapter();
    if (!adapter) throw new Error("This browser has no WebGPU.");
    const device = await adapter.requestDevice({ requiredFeatures });
    const failure = new Promise((_, reject) => {
        device.onuncapturederror = (event) => reject(event.error);
        device.lost.then(reject);
    });
    const kernels = await load(device);

    // A copy to a texture takes rows of a multiple of 256 bytes.
    const { clientWidth, clientHeight } = canvas;
    const columns = 64 * Math.ceil(Math.min(Math.sqrt((area * clientWidth) / clientHeight), clientWidth) / 64);
    const rows = Math.ceil((columns * clientHeight) / clientWidth);
    Object.assign(canvas, { width: columns, height: rows });
    const context = canvas.getContext("webgpu");
    context.configure({ device, format: "rgba8unorm", usage: GPUTextureUsage.COPY_DST });
    const pixels = upload(device, new Uint8Array(rows * columns * 4));
    const frame = setUp({ device, kernels, canvas, rows, columns, pixels });

    async function loop() {
        for (;;) {
            await new Promise(requestAnimationFrame);
            const encoder = device.createCommandEncoder();
            const pass = encoder.beginComputePass();
            const progress = frame(pass);
            pass.end();
            encoder.copyBufferToTexture({ buffer: pixels, bytesPerRow: 4 * columns }, { texture: context.getCurrentTexture() }, [columns, rows]);
            device.queue.submit([encoder.finish()]);
            await device.queue.onSubmittedWorkDone();
            status.textContent = progress;
        }
    }
    await Promise.race([loop(), failure]);
}
