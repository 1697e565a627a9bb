// From COCO's run lengths to an SVG path, which stays sharp at any zoom.

// Each number is digits of 5 bits, lowest first, and from the fourth on is relative to the last but one.
function runLengths(text) {
  const runs = [];
  let [value, scale] = [0, 1];
  for (const character of text) {
    const digit = character.charCodeAt(0) - 48;
    value += (digit & 31) * scale;
    scale *= 32;
    if (digit & 32) continue;
    runs.push(value - (digit & 16 ? scale : 0) + (runs.length > 2 ? runs.at(-2) : 0));
    [value, scale] = [0, 1];
  }
  return runs;
}

// For each column, the Y at which the mask starts, ends, starts again, and so on.
function columnsOf({ size: [height, width], counts }) {
  const columns = Array.from({ length: width + 1 }, () => []);
  let end = 0;
  runLengths(counts).forEach((length, index) => {
    const start = end;
    end += length;
    if (index % 2 === 0) return;
    for (let x = Math.floor(start / height); x * height < end; x++) {
      columns[x].push(Math.max(start - x * height, 0), Math.min(end - x * height, height));
    }
  });
  return columns;
}

// The pixel edges around the mask: for each corner, numbered as x * stride + y, the corners that it is joined to.
function edgesOf(segmentation, stride) {
  const joined = new Map();
  function join(a, b) {
    joined.set(a, [...(joined.get(a) ?? []), b]);
    joined.set(b, [...(joined.get(b) ?? []), a]);
  }
  let previous = [];
  columnsOf(segmentation).forEach((column, x) => {
    for (const y of column) join(x * stride + y, (x + 1) * stride + y);
    // Between each pair of these, exactly one of the two columns is in the mask.
    const changes = [...previous, ...column].sort((a, b) => a - b);
    for (let i = 0; i < changes.length; i += 2) {
      if (changes[i] < changes[i + 1]) join(x * stride + changes[i], x * stride + changes[i + 1]);
    }
    previous = column;
  });
  return joined;
}

// Closed loops, which the even-odd rule fills with exactly the mask's pixels.
export function outlineOf(segmentation) {
  const stride = segmentation.size[0] + 1;
  const [joined, steps] = [edgesOf(segmentation, stride), []];
  for (let [at, others] of joined) {
    if (others.length) steps.push(`M${Math.floor(at / stride)} ${at % stride}`);
    while (others.length) {
      const next = others.pop();
      others = joined.get(next);
      others.splice(others.indexOf(at), 1);
      const isLevel = Math.abs(next - at) === stride;
      if (isLevel && steps.at(-1)[0] === "H") steps.pop();
      steps.push(isLevel ? `H${Math.floor(next / stride)}` : `V${next % stride}`);
      at = next;
    }
  }
  return steps.join("");
}
