// The Makefile writes kernels/path_tracer.js from ../path_tracer/path_tracer.cube.
import * as tracer from "./kernels/path_tracer.js";
import { animate } from "./page.js";

const PIXELS = 1_000_000;
const SAMPLES_A_FRAME = 2;

animate(tracer, PIXELS, ({ device, kernels, canvas, rows, columns, pixels }) => {
    const light = { buffer: tracer.upload(device, new Float32Array(rows * columns * 3)), shape: [rows, columns] };
    let [samples, turn] = [0, 0];

    canvas.onpointermove = ({ buttons, movementX }) => {
        if (buttons) [samples, turn] = [0, turn - (Math.PI * movementX) / canvas.clientWidth];
    };

    return (pass) => {
        for (let each = 0; each < SAMPLES_A_FRAME; each++) kernels.trace(light, samples++, turn, pass);
        kernels.develop(light, pixels, pass);
        return `Sample ${samples}`;
    };
});
