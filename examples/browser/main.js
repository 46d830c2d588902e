// The Makefile writes kernels/coral.js from coral.cube.
import { load, requiredFeatures, upload } from "./kernels/coral.js";

const PATTERNS = {
    Coral: [{ feed: 0.0545, kill: 0.062 }, { feed: 0.03, kill: 0.0625 }],
    Maze: [{ feed: 0.029, kill: 0.057 }, { feed: 0.039, kill: 0.058 }],
    Waves: [{ feed: 0.014, kill: 0.045 }, { feed: 0.018, kill: 0.051 }],
};
const CELLS = 240_000;
const STEPS_A_FRAME = 16;

const [canvas, menu, button, status] = ["canvas", "select", "button", "#status"].map((each) => document.querySelector(each));

async function main() {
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
    const columns = 64 * Math.ceil(Math.min(Math.sqrt((CELLS * clientWidth) / clientHeight), clientWidth) / 64);
    const rows = Math.ceil((columns * clientHeight) / clientWidth);
    Object.assign(canvas, { width: columns, height: rows });
    const context = canvas.getContext("webgpu");
    context.configure({ device, format: "rgba8unorm", usage: GPUTextureUsage.COPY_DST });

    const field = () => ({ source: upload(device, new Float32Array(rows * columns * 2)), layout: { rows, columns: 2 * columns } });
    let [cells, next] = [field(), field()];
    const pixels = upload(device, new Uint8Array(rows * columns * 4));
    let brush = null;
    let steps = 0;

    menu.append(...Object.keys(PATTERNS).map((name) => new Option(name)));
    button.onclick = () => {
        kernels.sow(cells, Math.floor(Math.random() * 2 ** 32));
        steps = 0;
    };
    canvas.onpointerdown = canvas.onpointermove = canvas.onpointerup = ({ buttons, offsetX, offsetY }) => {
        const [row, column] = [(offsetY * rows) / canvas.clientHeight, (offsetX * columns) / canvas.clientWidth];
        brush = buttons ? { row, column, radius: 6 } : null;
    };
    canvas.onpointerleave = () => (brush = null);
    button.onclick();

    async function animate() {
        for (;;) {
            await new Promise(requestAnimationFrame);
            const encoder = device.createCommandEncoder();
            const pass = encoder.beginComputePass();
            for (let step = 0; step < STEPS_A_FRAME; step++) {
                kernels.react(cells, next, ...PATTERNS[menu.value], brush, pass);
                [cells, next] = [next, cells];
            }
            kernels.paint(cells, pixels, pass);
            pass.end();
            encoder.copyBufferToTexture({ buffer: pixels, bytesPerRow: 4 * columns }, { texture: context.getCurrentTexture() }, [columns, rows]);
            device.queue.submit([encoder.finish()]);
            await device.queue.onSubmittedWorkDone();
            status.textContent = `Step ${(steps += STEPS_A_FRAME)}`;
        }
    }
    await Promise.race([animate(), failure]);
}

main().catch((error) => (status.textContent = error.message));
