// The Makefile writes kernels/coral.js from coral.cube.
import * as coral from "./kernels/coral.js";
import { animate } from "./page.js";

const PATTERNS = {
    Coral: [{ feed: 0.0545, kill: 0.062 }, { feed: 0.03, kill: 0.0625 }],
    Maze: [{ feed: 0.029, kill: 0.057 }, { feed: 0.039, kill: 0.058 }],
    Waves: [{ feed: 0.014, kill: 0.045 }, { feed: 0.018, kill: 0.051 }],
};
const CELLS = 240_000;
const STEPS_A_FRAME = 16;

const [menu, button] = ["select", "button"].map((each) => document.querySelector(each));

animate(coral, CELLS, ({ device, kernels, canvas, rows, columns, pixels }) => {
    const field = () => ({ source: coral.upload(device, new Float32Array(rows * columns * 2)), layout: { rows, columns: 2 * columns } });
    let [cells, next] = [field(), field()];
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

    return (pass) => {
        for (let step = 0; step < STEPS_A_FRAME; step++) {
            kernels.react(cells, next, ...PATTERNS[menu.value], brush, pass);
            [cells, next] = [next, cells];
        }
        kernels.paint(cells, pixels, pass);
        return `Step ${(steps += STEPS_A_FRAME)}`;
    };
});
