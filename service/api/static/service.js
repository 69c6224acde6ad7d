// The page's requests. Every URL is relative, so the service may stand under any path.

const PATIENCE = 35; // Seconds: past the service's usual deadline, which it words better.
const SLOW_UPLOAD = 100_000; // Bytes a second.

export class Problem extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }

  /** Whether the same request may succeed later. */
  get passing() {
    return [0, 401, 408].includes(this.status) || this.status >= 500;
  }
}

export class Service {
  #authorization = null;

  /** A header takes bytes, so it goes as UTF-8. */
  useKey(key) {
    this.#authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key.trim()))}`;
  }

  overview() {
    return this.ask("page/overview");
  }

  /** A dropped folder would otherwise fail as if the service were down. */
  async inspect(file) {
    const start = await file.slice(0, 1).arrayBuffer().catch(() => null);
    if (!start?.byteLength) {
      throw new Problem("This is a folder, or a file that is empty or cannot be read.", 400);
    }
    const body = new FormData(); // As a raw body, a text that starts with `{` would pass for JSON.
    body.append("image", file, "image");
    return this.ask("page/inspect", { method: "POST", body }, file.size);
  }

  /** `seen` is from an earlier inspection: a small PNG, however large the photo was. */
  distort(seen, distortion, explain) {
    const query = new URLSearchParams({ ...distortion, cropped: true, explain });
    const body = JSON.stringify({ image: seen });
    return this.ask(`page/inspect?${query}`, { method: "POST", body });
  }

  async ask(url, options = {}, bytes = 0) {
    const seconds = Math.round(PATIENCE + bytes / SLOW_UPLOAD);
    const limit = new AbortController();
    const timer = setTimeout(() => limit.abort(), 1000 * seconds);
    try {
      return await this.#fetch(url, { ...options, signal: limit.signal });
    } catch (problem) {
      throw limit.signal.aborted ? new Problem(`No answer came in ${seconds} seconds.`) : problem;
    } finally {
      clearTimeout(timer);
    }
  }

  async #fetch(url, options) {
    const headers = { ...options.headers, ...(this.#authorization && { authorization: this.#authorization }) };
    const response = await fetch(url, { ...options, headers }).catch(() => {
      throw new Problem("The request did not get through. Is the service still running?");
    });
    const body = await response.json().catch(() => null);
    if (response.ok && body) return body;
    const otherwise = `Something other than Demur answered, with status ${response.status}.`;
    throw new Problem(body?.detail ?? otherwise, response.status);
  }
}
