// Turns the mouse, a pen or fingers into clicks, boxes, zooming and panning. Positions are on the stage.

const SLIP = { mouse: 10, pen: 14, touch: 18 }; // screen pixels: a shorter drag is still a click
const [LEFT, MIDDLE, RIGHT] = [0, 1, 2];

const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const middle = (a, b) => [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2];

// Calls on.click(position, isBackground), on.drag(box or null) while a box is drawn, and on.box(box).
export function watchGestures(stage, view, on) {
  const pointers = new Map();
  let press = null; // the only pointer, for as long as it may become a click or a box

  function position(event) {
    const { left, top } = stage.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  function boxTo(at) {
    const [x, y] = press.at;
    if (distance(press.at, at) < press.slip) return null;
    return [Math.min(x, at[0]), Math.min(y, at[1]), Math.max(x, at[0]), Math.max(y, at[1])];
  }

  function cancel() {
    press = null;
    on.drag(null);
  }

  stage.onpointerdown = (event) => {
    if (![LEFT, MIDDLE, RIGHT].includes(event.button)) return;
    const { button, shiftKey, pointerType, pointerId } = event;
    stage.setPointerCapture(pointerId);
    pointers.set(pointerId, position(event));
    if (pointers.size > 1 || button === MIDDLE) return cancel();
    press = { at: position(event), button, shiftKey, slip: SLIP[pointerType] ?? SLIP.mouse };
  };

  stage.onpointermove = (event) => {
    const [from, to] = [pointers.get(event.pointerId), position(event)];
    if (!from) return;
    pointers.set(event.pointerId, to);
    const other = [...pointers].find(([id]) => id !== event.pointerId)?.[1];
    if (other) {
      const factor = Math.max(distance(to, other), 1) / Math.max(distance(from, other), 1);
      view.move(factor, middle(from, other), middle(to, other));
    } else if (!press) view.move(1, from, to);
    else if (press.button === LEFT) on.drag(boxTo(to));
    else if (boxTo(to)) {
      view.move(1, press.at, to); // a drag with the right button pans
      cancel();
    }
  };

  stage.onpointerup = (event) => {
    pointers.delete(event.pointerId);
    if (!press) return;
    const [{ at, button, shiftKey }, box] = [press, boxTo(position(event))];
    cancel();
    if (!box) on.click(at, button === RIGHT || shiftKey);
    else if (button === LEFT) on.box(box);
  };

  stage.onpointercancel = (event) => {
    pointers.delete(event.pointerId);
    cancel();
  };

  stage.oncontextmenu = (event) => event.preventDefault();

  function zoom(event) {
    event.preventDefault();
    if (press) return;
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    view.move(Math.exp(-pixels * (event.ctrlKey ? 0.01 : 0.002)), position(event)); // Ctrl: a trackpad's pinch
  }
  stage.addEventListener("wheel", zoom, { passive: false });
}
