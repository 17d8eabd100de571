// An answer, a span for each token. Spans are reused, so a refresh cannot swallow a click.

export default function ({ data, parentElement, setTriggerValue }) {
  const answer = parentElement.querySelector(".answer");
  const spans = [...answer.children];
  data.tokens.forEach(([text, step, depth], index) => {
    const span = spans[index] ?? answer.appendChild(document.createElement("span"));
    if (span.textContent !== text) span.textContent = text;
    span.dataset.step = step;
    span.title = `Step ${step}: ${depth ? `draft accepted at depth ${depth}` : "the model's own"}`;
    span.classList.toggle("draft", depth > 0);
    span.classList.toggle("chosen", step === data.step);
  });
  answer.onclick = ({ target }) => {
    if (target.dataset.step) setTriggerValue("step", Number(target.dataset.step));
  };
}
