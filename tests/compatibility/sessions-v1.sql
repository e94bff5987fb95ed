-- The sessions of sessions-v1.db, as the Postgres store of format 1 kept them. From pg_dump.
CREATE TABLE public.effectagent_entries (
    session bigint NOT NULL,
    "position" integer NOT NULL,
    id text NOT NULL,
    entry text NOT NULL,
    "time" double precision NOT NULL,
    tokens integer NOT NULL
);
CREATE TABLE public.effectagent_facts (
    n bigint NOT NULL,
    workspace text NOT NULL,
    fact text NOT NULL,
    digest bytea NOT NULL
);
ALTER TABLE public.effectagent_facts ALTER COLUMN n ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.effectagent_facts_n_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.effectagent_format (
    version integer
);
CREATE TABLE public.effectagent_sessions (
    n bigint NOT NULL,
    id text NOT NULL,
    root text NOT NULL,
    info text NOT NULL,
    claim text,
    length integer DEFAULT 0 NOT NULL,
    updated double precision
);
ALTER TABLE public.effectagent_sessions ALTER COLUMN n ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.effectagent_sessions_n_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.effectagent_snapshots (
    session bigint NOT NULL,
    view text NOT NULL
);
CREATE TABLE public.effectagent_terms (
    session bigint NOT NULL,
    "position" integer NOT NULL,
    size integer NOT NULL,
    counts jsonb NOT NULL
);
INSERT INTO public.effectagent_entries VALUES (1, 1, 'profile0', '{"type":"configured","profile":{"name":"main","prompt":"","model":"bakery/model","context_window":null,"tools":["oven","write","task","mcp__*"],"disallowed_tools":[],"pool":["oven","write","task","mcp__*"],"rules":[[],[]],"skills":null,"compaction":{"config":{"trigger_tokens":0,"trigger_messages":0,"reserved":20000,"keep_tokens":-1,"keep_messages":20,"keep_tokens_min":2000,"keep_tokens_max":8000,"keep_tokens_ratio":0.25,"summary_prompt":"Below is the record of an agent''s work. The agent will lose it, and go on from your notes alone.\n\n{messages}\n\nWrite the notes now. Keep the goals and constraints, what is done and what was learned (with exact names, paths, numbers and errors), and what remains. Do not answer or continue the work.","flush_before_compact":true,"offload_before_compact":true,"model":null},"source":"declared"},"max_steps":500,"temperature":null,"top_p":null,"concurrency":8,"depth":0,"max_depth":1,"remote":false,"labels":{}}}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 2, 'u0-cd072c', '{"type":"prompted","message":{"text":"Bake 面包."}}', 1767225600, 12);
INSERT INTO public.effectagent_entries VALUES (1, 3, 'began-u0-cd072c', '{"type":"began"}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 4, 'brief3', '{"type":"briefed","briefing":{"system":"You are a capable agent. Use your tools to find things out rather than guessing. When the task is done, answer briefly and say what you could not do.\n\nWorking folder: /workspace\nGit repository: no\nPlatform: unknown\nDate: 2026-01-01\nModel: bakery/model","tools":[{"name":"write","description":"Create or overwrite a file.","parameters":{"type":"object","properties":{"path":{"type":"string"},"content":{"type":"string"}},"required":["path","content"],"additionalProperties":false},"concurrent":false,"guarded":true},{"name":"recall","description":"Search history that has left your context, or read an entry by id.","parameters":{"type":"object","properties":{"query":{"type":"string","default":""},"id":{"type":"string","default":""},"offset":{"type":"integer","default":0}},"required":[],"additionalProperties":false},"repeatable":true},{"name":"task","description":"Give a subagent a task. It sees only the prompt. Pass task_id to continue one. Agents:\n- general-purpose: Takes on any task of several steps.\n- explore: Searches and reads files. Changes nothing.","parameters":{"type":"object","properties":{"description":{"type":"string","default":""},"agent":{"type":"string","default":"general-purpose"},"prompt":{"type":"string"},"task_id":{"type":"string","default":""}},"required":["prompt"],"additionalProperties":false},"repeatable":true,"guarded":true},{"name":"oven","description":"Bake a loaf.","parameters":{"type":"object","properties":{"loaf":{"type":"string"}},"required":["loaf"],"additionalProperties":false}}],"window":4000,"tokens":521}}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 5, 'a1', '{"type":"replied","reply":{"message":{"calls":[{"id":"call_1_1","name":"oven","arguments":"{\"loaf\": \"rye\"}"},{"id":"call_1_2","name":"oven","arguments":"{\"loaf\": \"spelt\"}"}]},"usage":{"input":483,"output":46}},"seen":4}', 1767225600, 46);
INSERT INTO public.effectagent_entries VALUES (1, 6, 's1.1', '{"type":"started","key":"1.1"}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 7, 's1.2', '{"type":"started","key":"1.2"}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 8, 't1.1', '{"type":"returned","key":"1.1","result":{"call_id":"call_1_1","name":"oven","text":"The rye took 47 minutes. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. "}}', 1767225600, 388);
INSERT INTO public.effectagent_entries VALUES (1, 9, 't1.2', '{"type":"returned","key":"1.2","result":{"call_id":"call_1_2","name":"oven","text":"The spelt took 47 minutes. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. "}}', 1767225600, 389);
INSERT INTO public.effectagent_entries VALUES (1, 10, 'a2', '{"type":"replied","reply":{"message":{"calls":[{"id":"call_2_1","name":"task","arguments":"{\"prompt\": \"Check the starter.\"}"}]},"usage":{"input":1306,"output":30}},"seen":9}', 1767225600, 30);
INSERT INTO public.effectagent_entries VALUES (1, 11, 't2.1', '{"type":"returned","key":"2.1","result":{"call_id":"call_2_1","name":"task","text":"The starter is lively.\n\n[task_id: t2.1]"},"usage":{"input":316,"output":11}}', 1767225600, 21);
INSERT INTO public.effectagent_entries VALUES (1, 12, 'a3', '{"type":"replied","reply":{"message":{},"usage":{"input":1357,"output":5}},"seen":11}', 1767225600, 5);
INSERT INTO public.effectagent_entries VALUES (1, 13, 'n12', '{"type":"nudged","text":"Your reply was empty. Call a tool, or give your answer."}', 1767225600, 20);
INSERT INTO public.effectagent_entries VALUES (1, 14, 'a4', '{"type":"replied","reply":{"message":{"calls":[{"id":"call_4_1","name":"write","arguments":"{\"path\": \"a\", \"content\": \"x\"}"}]},"usage":{"input":1377,"output":32}},"seen":13}', 1767225600, 32);
INSERT INTO public.effectagent_entries VALUES (1, 15, 'g4.1-14-bakery', '{"type":"granted","accesses":[{"tool":"write","target":"a","default":"ask","family":"edit","alias":"/workspace/a"}]}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 16, 's4.1', '{"type":"started","key":"4.1"}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 17, 't4.1', '{"type":"returned","key":"4.1","result":{"call_id":"call_4_1","name":"write","text":"Created a (1 bytes)."}}', 1767225600, 13);
INSERT INTO public.effectagent_entries VALUES (1, 18, 'a5', '{"type":"replied","reply":{"message":{"calls":[{"id":"call_5_1","name":"oven","arguments":"{\"loaf\": \"roll 0\"}"}]},"usage":{"input":1422,"output":26}},"seen":17,"starts":true}', 1767225600, 26);
INSERT INTO public.effectagent_entries VALUES (1, 19, 't5.1', '{"type":"returned","key":"5.1","result":{"call_id":"call_5_1","name":"oven","text":"The roll 0 took 47 minutes. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. "}}', 1767225600, 390);
INSERT INTO public.effectagent_entries VALUES (1, 20, 'a6', '{"type":"replied","reply":{"message":{"calls":[{"id":"call_6_1","name":"oven","arguments":"{\"loaf\": \"roll 1\"}"}]},"usage":{"input":1838,"output":26}},"seen":19,"starts":true}', 1767225600, 26);
INSERT INTO public.effectagent_entries VALUES (1, 21, 't6.1', '{"type":"returned","key":"6.1","result":{"call_id":"call_6_1","name":"oven","text":"The roll 1 took 47 minutes. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. "}}', 1767225600, 390);
INSERT INTO public.effectagent_entries VALUES (1, 22, 'a7', '{"type":"replied","reply":{"message":{"calls":[{"id":"call_7_1","name":"oven","arguments":"{\"loaf\": \"roll 2\"}"}]},"usage":{"input":2254,"output":26}},"seen":21,"starts":true}', 1767225600, 26);
INSERT INTO public.effectagent_entries VALUES (1, 23, 't7.1', '{"type":"returned","key":"7.1","result":{"call_id":"call_7_1","name":"oven","text":"The roll 2 took 47 minutes. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. "}}', 1767225600, 390);
INSERT INTO public.effectagent_entries VALUES (1, 24, 'a8', '{"type":"replied","reply":{"message":{"calls":[{"id":"call_8_1","name":"oven","arguments":"{\"loaf\": \"roll 3\"}"}]},"usage":{"input":2670,"output":26}},"seen":23,"starts":true}', 1767225600, 26);
INSERT INTO public.effectagent_entries VALUES (1, 25, 't8.1', '{"type":"returned","key":"8.1","result":{"call_id":"call_8_1","name":"oven","text":"The roll 3 took 47 minutes. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. "}}', 1767225600, 390);
INSERT INTO public.effectagent_entries VALUES (1, 26, 'prune25', '{"type":"hidden","ids":["t1.1","t1.2","t5.1"]}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 27, 'a9', '{"type":"replied","reply":{"message":{"calls":[{"id":"call_9_1","name":"oven","arguments":"{\"loaf\": \"roll 4\"}"}]},"usage":{"input":1994,"output":26}},"seen":26,"starts":true}', 1767225600, 26);
INSERT INTO public.effectagent_entries VALUES (1, 28, 't9.1', '{"type":"returned","key":"9.1","result":{"call_id":"call_9_1","name":"oven","text":"The roll 4 took 47 minutes. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. Steam, then dry heat. "}}', 1767225600, 390);
INSERT INTO public.effectagent_entries VALUES (1, 29, 'refused28', '{"type":"refused","window":3000}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 30, 'mark29', '{"type":"marked","auto":true,"overflow":true}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 31, 'spent30', '{"type":"spent","usage":{"input":1125,"output":11}}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 32, 'spent31', '{"type":"spent","usage":{"input":1150,"output":11}}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 33, 'c30', '{"type":"summarized","summary":"Loaves were baked.","keep":["u0-cd072c","a8","t8.1","a9","t9.1"],"seen":30}', 1767225600, 11);
INSERT INTO public.effectagent_entries VALUES (1, 34, 'brief33', '{"type":"briefed","briefing":{"system":"You are a capable agent. Use your tools to find things out rather than guessing. When the task is done, answer briefly and say what you could not do.\n\nWorking folder: /workspace\nGit repository: no\nPlatform: unknown\nDate: 2026-01-01\nModel: bakery/model\n\nRemembered from earlier sessions:\n- The baker likes rye.","tools":[{"name":"write","description":"Create or overwrite a file.","parameters":{"type":"object","properties":{"path":{"type":"string"},"content":{"type":"string"}},"required":["path","content"],"additionalProperties":false},"concurrent":false,"guarded":true},{"name":"recall","description":"Search history that has left your context, or read an entry by id.","parameters":{"type":"object","properties":{"query":{"type":"string","default":""},"id":{"type":"string","default":""},"offset":{"type":"integer","default":0}},"required":[],"additionalProperties":false},"repeatable":true},{"name":"task","description":"Give a subagent a task. It sees only the prompt. Pass task_id to continue one. Agents:\n- general-purpose: Takes on any task of several steps.\n- explore: Searches and reads files. Changes nothing.","parameters":{"type":"object","properties":{"description":{"type":"string","default":""},"agent":{"type":"string","default":"general-purpose"},"prompt":{"type":"string"},"task_id":{"type":"string","default":""}},"required":["prompt"],"additionalProperties":false},"repeatable":true,"guarded":true},{"name":"oven","description":"Bake a loaf.","parameters":{"type":"object","properties":{"loaf":{"type":"string"}},"required":["loaf"],"additionalProperties":false}}],"window":4000,"tokens":539}}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 35, 'end34', '{"type":"ended","error":{"type":"ModelError","message":"down","session":"bakery","kind":"auth"}}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 36, 'began35', '{"type":"began"}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 37, 'brief36', '{"type":"briefed"}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 38, 'a10', '{"type":"replied","reply":{"message":{"calls":[{"id":"call_10_1","name":"write","arguments":"{\"path\": \"b\", \"content\": \"y\"}"}]},"usage":{"input":1370,"output":32}},"seen":37}', 1767225600, 32);
INSERT INTO public.effectagent_entries VALUES (1, 39, 'q10.1-38', '{"type":"asked","question":{"session":"bakery","key":"10.1","agent":"main","call":{"id":"call_10_1","name":"write","arguments":"{\"path\": \"b\", \"content\": \"y\"}"},"accesses":[{"tool":"write","target":"b","default":"ask","family":"edit","alias":"/workspace/b"}]}}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 40, 'd10.1-39', '{"type":"answered","key":"10.1","decision":"once"}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 41, 's10.1', '{"type":"started","key":"10.1"}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 42, 't10.1', '{"type":"returned","key":"10.1","result":{"call_id":"call_10_1","name":"write","text":"Created b (1 bytes)."}}', 1767225600, 13);
INSERT INTO public.effectagent_entries VALUES (1, 43, 'a11', '{"type":"replied","reply":{"message":{"calls":[{"id":"call_11_1","name":"write","arguments":"{\"path\": \"c\", \"content\": \"z\"}"}]},"usage":{"input":1415,"output":32}},"seen":42}', 1767225600, 32);
INSERT INTO public.effectagent_entries VALUES (1, 44, 'q11.1-43', '{"type":"asked","question":{"session":"bakery","key":"11.1","agent":"main","call":{"id":"call_11_1","name":"write","arguments":"{\"path\": \"c\", \"content\": \"z\"}"},"accesses":[{"tool":"write","target":"c","default":"ask","family":"edit","alias":"/workspace/c"}]}}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 45, 'brief44', '{"type":"briefed"}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 46, 'mark45', '{"type":"marked","auto":false}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (1, 47, 'unmark46', '{"type":"unmarked"}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (2, 1, 'profile0', '{"type":"configured","profile":{"name":"general-purpose","prompt":"","model":"bakery/model","context_window":null,"tools":["oven","write","task","mcp__*"],"disallowed_tools":["task"],"pool":["oven","write","task","mcp__*"],"rules":[[],[],[]],"skills":null,"compaction":{"config":{"trigger_tokens":0,"trigger_messages":0,"reserved":20000,"keep_tokens":-1,"keep_messages":20,"keep_tokens_min":2000,"keep_tokens_max":8000,"keep_tokens_ratio":0.25,"summary_prompt":"Below is the record of an agent''s work. The agent will lose it, and go on from your notes alone.\n\n{messages}\n\nWrite the notes now. Keep the goals and constraints, what is done and what was learned (with exact names, paths, numbers and errors), and what remains. Do not answer or continue the work.","flush_before_compact":true,"offload_before_compact":true,"model":null},"source":"parent"},"max_steps":500,"temperature":null,"top_p":null,"concurrency":8,"depth":1,"max_depth":1,"remote":false,"labels":{}}}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (2, 2, 'u2.1', '{"type":"prompted","message":{"text":"Check the starter."}}', 1767225600, 11);
INSERT INTO public.effectagent_entries VALUES (2, 3, 'began-u2.1', '{"type":"began"}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (2, 4, 'brief3', '{"type":"briefed","briefing":{"system":"You are a capable agent. Use your tools to find things out rather than guessing. When the task is done, answer briefly and say what you could not do.\n\nWorking folder: /workspace\nGit repository: no\nPlatform: unknown\nDate: 2026-01-01\nModel: bakery/model","tools":[{"name":"write","description":"Create or overwrite a file.","parameters":{"type":"object","properties":{"path":{"type":"string"},"content":{"type":"string"}},"required":["path","content"],"additionalProperties":false},"concurrent":false,"guarded":true},{"name":"recall","description":"Search history that has left your context, or read an entry by id.","parameters":{"type":"object","properties":{"query":{"type":"string","default":""},"id":{"type":"string","default":""},"offset":{"type":"integer","default":0}},"required":[],"additionalProperties":false},"repeatable":true},{"name":"oven","description":"Bake a loaf.","parameters":{"type":"object","properties":{"loaf":{"type":"string"}},"required":["loaf"],"additionalProperties":false}}],"window":4000,"tokens":345}}', 1767225600, 0);
INSERT INTO public.effectagent_entries VALUES (2, 5, 'a1', '{"type":"replied","reply":{"message":{"text":"The starter is lively."},"usage":{"input":316,"output":11}},"seen":4}', 1767225600, 11);
INSERT INTO public.effectagent_facts OVERRIDING SYSTEM VALUE VALUES (1, '/workspace', 'The baker likes rye.', '\x31c6269b5bc55e30c4312eea21795bf983495ef69eb3b1eb7a9bf3e4717b03ca');
INSERT INTO public.effectagent_format VALUES (1);
INSERT INTO public.effectagent_sessions OVERRIDING SYSTEM VALUE VALUES (1, 'bakery', 'bakery', '{"id":"bakery","root":"bakery","title":"Bake 面包.","workspace":"/workspace","created":1767225600.0,"updated":1767225600.0}', NULL, 47, 1767225600);
INSERT INTO public.effectagent_sessions OVERRIDING SYSTEM VALUE VALUES (2, 'bakery/t2.1', 'bakery', '{"id":"bakery/t2.1","root":"bakery","parent":"bakery","title":"Check the starter.","workspace":"/workspace","created":1767225600.0,"updated":1767225600.0}', NULL, 5, 1767225600);
INSERT INTO public.effectagent_terms VALUES (1, 1, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 2, 4, '{"包": 1, "面": 1, "bake": 1, "面包": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 3, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 4, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 5, 6, '{"rye": 1, "loaf": 2, "oven": 2, "spelt": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 6, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 7, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 8, 245, '{"47": 1, "dry": 60, "rye": 1, "the": 1, "heat": 60, "then": 60, "took": 1, "steam": 60, "minutes": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 9, 245, '{"47": 1, "dry": 60, "the": 1, "heat": 60, "then": 60, "took": 1, "spelt": 1, "steam": 60, "minutes": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 10, 5, '{"the": 1, "task": 1, "check": 1, "prompt": 1, "starter": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 11, 11, '{"1": 1, "2": 1, "t": 1, "id": 1, "is": 1, "t2": 1, "the": 1, "task": 1, "lively": 1, "starter": 1, "task_id": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 12, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 13, 11, '{"a": 1, "or": 1, "was": 1, "call": 1, "give": 1, "tool": 1, "your": 2, "empty": 1, "reply": 1, "answer": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 14, 5, '{"a": 1, "x": 1, "path": 1, "write": 1, "content": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 15, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 16, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 17, 4, '{"1": 1, "a": 1, "bytes": 1, "created": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 18, 4, '{"0": 1, "loaf": 1, "oven": 1, "roll": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 19, 246, '{"0": 1, "47": 1, "dry": 60, "the": 1, "heat": 60, "roll": 1, "then": 60, "took": 1, "steam": 60, "minutes": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 20, 4, '{"1": 1, "loaf": 1, "oven": 1, "roll": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 21, 246, '{"1": 1, "47": 1, "dry": 60, "the": 1, "heat": 60, "roll": 1, "then": 60, "took": 1, "steam": 60, "minutes": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 22, 4, '{"2": 1, "loaf": 1, "oven": 1, "roll": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 23, 246, '{"2": 1, "47": 1, "dry": 60, "the": 1, "heat": 60, "roll": 1, "then": 60, "took": 1, "steam": 60, "minutes": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 24, 4, '{"3": 1, "loaf": 1, "oven": 1, "roll": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 25, 246, '{"3": 1, "47": 1, "dry": 60, "the": 1, "heat": 60, "roll": 1, "then": 60, "took": 1, "steam": 60, "minutes": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 26, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 27, 4, '{"4": 1, "loaf": 1, "oven": 1, "roll": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 28, 246, '{"4": 1, "47": 1, "dry": 60, "the": 1, "heat": 60, "roll": 1, "then": 60, "took": 1, "steam": 60, "minutes": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 29, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 30, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 31, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 32, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 33, 3, '{"were": 1, "baked": 1, "loaves": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 34, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 35, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 36, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 37, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 38, 5, '{"b": 1, "y": 1, "path": 1, "write": 1, "content": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 39, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 40, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 41, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 42, 4, '{"1": 1, "b": 1, "bytes": 1, "created": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 43, 5, '{"c": 1, "z": 1, "path": 1, "write": 1, "content": 1}');
INSERT INTO public.effectagent_terms VALUES (1, 44, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 45, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 46, 0, '{}');
INSERT INTO public.effectagent_terms VALUES (1, 47, 0, '{}');
SELECT pg_catalog.setval('public.effectagent_facts_n_seq', 1, true);
SELECT pg_catalog.setval('public.effectagent_sessions_n_seq', 2, true);
ALTER TABLE ONLY public.effectagent_entries
    ADD CONSTRAINT effectagent_entries_id_session_key UNIQUE (id, session);
ALTER TABLE ONLY public.effectagent_entries
    ADD CONSTRAINT effectagent_entries_pkey PRIMARY KEY (session, "position");
ALTER TABLE ONLY public.effectagent_facts
    ADD CONSTRAINT effectagent_facts_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY public.effectagent_sessions
    ADD CONSTRAINT effectagent_sessions_id_key UNIQUE (id);
ALTER TABLE ONLY public.effectagent_sessions
    ADD CONSTRAINT effectagent_sessions_pkey PRIMARY KEY (n);
ALTER TABLE ONLY public.effectagent_snapshots
    ADD CONSTRAINT effectagent_snapshots_pkey PRIMARY KEY (session);
ALTER TABLE ONLY public.effectagent_terms
    ADD CONSTRAINT effectagent_terms_pkey PRIMARY KEY (session, "position");
CREATE INDEX effectagent_facts_workspace_idx ON public.effectagent_facts USING hash (workspace);
CREATE INDEX effectagent_sessions_root_idx ON public.effectagent_sessions USING btree (root);
ALTER TABLE ONLY public.effectagent_entries
    ADD CONSTRAINT effectagent_entries_session_fkey FOREIGN KEY (session) REFERENCES public.effectagent_sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY public.effectagent_snapshots
    ADD CONSTRAINT effectagent_snapshots_session_fkey FOREIGN KEY (session) REFERENCES public.effectagent_sessions(n) ON DELETE CASCADE;
ALTER TABLE ONLY public.effectagent_terms
    ADD CONSTRAINT effectagent_terms_session_fkey FOREIGN KEY (session) REFERENCES public.effectagent_sessions(n) ON DELETE CASCADE;
