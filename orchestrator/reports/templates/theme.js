// The reader's theme is kept in the browser, so that a shared link does not carry it.
const THEME_KEY = "cudasan-batch.theme";
const rootStyle = document.documentElement.style;

// A sandboxed frame has no storage. The theme then lasts until the page is loaded again.
function withStorage(action) {
  try {
    return action(localStorage);
  } catch {
    return null;
  }
}

rootStyle.colorScheme = withStorage((storage) => storage.getItem(THEME_KEY)) ?? "";
byId("theme").hidden = false;
byId("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  rootStyle.colorScheme = (rootStyle.colorScheme || system) === "dark" ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME_KEY, rootStyle.colorScheme));
});
