// A draft tree that grows to the right, a row for each leaf, with the accepted path on top.

function element(className, text = "") {
  return Object.assign(document.createElement("div"), { className, textContent: text });
}

function branchOf({ label, tooltip, accepted, parent }) {
  const kind = parent < 0 ? "root" : accepted ? "accepted" : "";
  const branch = element("branch");
  branch.append(Object.assign(element(`node ${kind}`, label), { title: tooltip }));
  branch.append(element("children"));
  return branch;
}

export default function ({ data: { nodes }, parentElement }) {
  const branches = nodes.map(branchOf);
  const depths = [];
  nodes.forEach(({ parent, accepted }, index) => {
    depths.push(parent < 0 ? 0 : depths[parent] + 1);
    branches[parent]?.lastChild[accepted ? "prepend" : "append"](branches[index]);
  });

  const columns = Math.max(...depths) + 1;
  const header = element("depths");
  for (let depth = 0; depth < columns; depth++) header.append(element("", depth || "root"));

  const tree = parentElement.querySelector(".tree");
  // As wide as the columns allow; past that, the tree scrolls.
  const width = `(100cqw - ${columns} * 2 * var(--link)) / ${columns}`;
  tree.style.setProperty("--node", `clamp(50px, ${width}, 130px)`);
  tree.replaceChildren(header, branches[0]);
}
