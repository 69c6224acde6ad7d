// Names of classes and files come from users, so they only ever enter the page as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Sets `--at`, the share of its track at which a bar ends or a mark stands. */
export function place(node, share) {
  node.style.setProperty("--at", Math.min(1, Math.max(0, share)));
  return node;
}
