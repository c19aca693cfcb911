/** @file How light a colour looks, and how different two colours look. */

const CHANNEL_LEVELS = Array.from({ length: 12 }, (_, level) => (16 + 21 * level).toString(16));
// Limits in Oklab: a darker colour is lost on the dark theme, a lighter one on the light theme.
const MIN_LIGHTNESS = 0.47;
const MAX_LIGHTNESS = 0.82;
const MIN_CHROMA = 0.06;
const MAX_CHROMA = 0.21;
const DARK_TEXT_FROM_LIGHTNESS = 0.6;

/**
 * Return whether dark text is easier to read on a colour than white text.
 * @param {string} colour In the form #RRGGBB.
 */
export function isLight(colour) {
  return toOklab(colour)[0] > DARK_TEXT_FROM_LIGHTNESS;
}

/**
 * Yield colours that show on both a light and a dark page. Each is the farthest from `taken` and from those before it.
 * @param {string[]} taken
 * @returns {Generator<string, never>}
 */
export function* distinctColours(taken) {
  const candidates = usableColours().map((colour) => ({ colour, position: toOklab(colour), distance: Infinity }));
  /** @param {string} colour */
  const take = (colour) => {
    const position = toOklab(colour);
    for (const candidate of candidates) {
      const distance = Math.hypot(...candidate.position.map((value, axis) => value - position[axis]));
      candidate.distance = Math.min(candidate.distance, distance);
    }
  };
  taken.forEach(take);
  while (true) {
    const { colour } = candidates.reduce((best, candidate) => (candidate.distance > best.distance ? candidate : best));
    take(colour);
    yield colour;
  }
}

function usableColours() {
  const colours = CHANNEL_LEVELS.flatMap((red) =>
    CHANNEL_LEVELS.flatMap((green) => CHANNEL_LEVELS.map((blue) => `#${red}${green}${blue}`.toUpperCase())),
  );
  return colours.filter((colour) => {
    const [lightness, a, b] = toOklab(colour);
    const chroma = Math.hypot(a, b);
    return lightness >= MIN_LIGHTNESS && lightness <= MAX_LIGHTNESS && chroma >= MIN_CHROMA && chroma <= MAX_CHROMA;
  });
}

/**
 * Convert sRGB to Oklab, in which the distance between two colours is about their perceived difference.
 * @param {string} colour In the form #RRGGBB.
 */
function toOklab(colour) {
  const [red, green, blue] = [1, 3, 5].map((start) => {
    const value = parseInt(colour.slice(start, start + 2), 16) / 255;
    return value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
  });
  const long = Math.cbrt(0.4122 * red + 0.5363 * green + 0.0515 * blue);
  const medium = Math.cbrt(0.2119 * red + 0.6807 * green + 0.1074 * blue);
  const short = Math.cbrt(0.0883 * red + 0.2817 * green + 0.63 * blue);
  return [
    0.2105 * long + 0.7936 * medium - 0.0041 * short,
    1.978 * long - 2.4286 * medium + 0.4506 * short,
    0.0259 * long + 0.7828 * medium - 0.8087 * short,
  ];
}
