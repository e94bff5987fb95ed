// npm's AG-UI client, driven by one JSON command a line. It throws on any event out of order.
const { HttpAgent } = require("@ag-ui/client");

const agents = new Map();

async function run({ name, url, thread, headers, add, keep, leaveAt, ...parameters }) {
  if (!agents.has(name)) agents.set(name, new HttpAgent({ url, threadId: thread, headers }));
  const agent = agents.get(name);
  agent.url = url;
  if (keep) agent.setMessages(agent.messages.slice(0, keep));
  agent.addMessages(add);
  const events = [];
  let thrown = null;
  const onEvent = ({ event }) => {
    events.push(event);
    if (event.type === leaveAt) agent.abortRun();
  };
  await agent.runAgent(parameters, { onEvent }).catch((error) => (thrown = String(error)));
  return { events, thrown, messages: agent.messages, state: agent.state, interrupts: agent.pendingInterrupts };
}

(async () => {
  const print = console.log;
  console.log = console.info = console.error;
  for await (const line of require("readline").createInterface({ input: process.stdin })) {
    print(JSON.stringify(await run(JSON.parse(line))));
  }
})();
