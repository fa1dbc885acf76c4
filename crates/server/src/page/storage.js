// Small values in the browser's storage. A value that the browser refuses lasts as long as the tab.

class Store {
  #area;
  /** The values that the browser has refused, where null stands for one that was removed. */
  refused = new Map();

  /** `area` is a function, since a browser that blocks storage throws at the mere mention of it. */
  constructor(area) {
    this.#area = area;
  }

  #attempt(use, otherwise) {
    try {
      return use(this.#area());
    } catch {
      return otherwise;
    }
  }

  get(key) {
    return this.refused.has(key) ? this.refused.get(key) : this.#attempt((area) => area.getItem(key), null);
  }

  /** Null removes the value. */
  set(key, value) {
    this.refused.set(key, value);
    this.#attempt((area) => {
      if (value === null) area.removeItem(key);
      else area.setItem(key, value);
      this.refused.delete(key);
    });
  }

  keys() {
    const all = new Set([...this.#attempt(Object.keys, []), ...this.refused.keys()]);
    return [...all].filter((key) => this.get(key) !== null);
  }
}

export const browserStore = new Store(() => localStorage);
export const tabStore = new Store(() => sessionStorage);
