// Runs before Perfetto, which asks Google for a script and probes a local port. The frame's
// content security policy would block both; failing them here keeps them from being tried at all.

(() => {
  const isForeign = (url) => new URL(url, location.href).origin !== location.origin;

  const fetchAnywhere = window.fetch;
  window.fetch = (url, options) =>
    isForeign(url) ? Promise.reject(new TypeError("Offline")) : fetchAnywhere(url, options);

  const append = document.head.append.bind(document.head);
  document.head.append = (element) =>
    element.src && isForeign(element.src) ? element.onerror?.() : append(element);
})();
