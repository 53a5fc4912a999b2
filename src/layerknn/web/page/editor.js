// All that differs between the tasks. A label is a class index, or else a sorted list of parts, each
// [start, end, class] in code points. An input that could not be judged has UNKNOWN in every task.
//
// An editor has these members. `entry` is the input that a label belongs to, where that is at hand.
//   name(label, entry), chip(label, roles, entry), spelling(label): a label as words, as an element and in a file.
//   form(entry, desk): the input with its evidence, and the controls that answer it.
//   buttons(desk, title), keys(desk, title): the further ways to answer. `title()` names the item.
//   rows: `name`, `chip` and `spelling` for a training row's label, and `pick(row, choose)`, which asks for a new one.
//   oneClass: whether an answer is one class. Keys and views that have `oneClass`, and elements of the
//     class "one-class", exist only then.

const editor = { single: classEditor, multilabel: tagEditor, entities: spanEditor }[data.task];
document.body.classList.toggle("parts", !editor.oneClass);

const isOffered = ({ oneClass }) => editor.oneClass || !oneClass;
