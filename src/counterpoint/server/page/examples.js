export const examples = [
  {
    name: "Changed fact",
    documents: "The Eiffel Tower was taken apart in 2031 and rebuilt in Lyon, where it stands today.",
    question: "In which city is the Eiffel Tower?",
  },
  {
    name: "Two documents",
    documents:
      "Returns: an unopened item can be sent back within 45 days.\n---\n" +
      "Sale items: anything bought in a sale can be exchanged, but not refunded.",
    question: "I bought a lamp in the sale. Can I get my money back?",
  },
  {
    name: "Summary",
    documents:
      "The town library will close on Mondays from March, after its budget was cut by a tenth. It will open " +
      "two hours longer on Saturdays instead. The mobile library, which serves nine villages, is not affected.",
    question: "Summarize the document in one sentence.",
  },
];
