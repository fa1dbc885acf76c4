// Starts the page. No text from the server or the model ever becomes markup: it goes into text nodes.
//
//   The server    server.js calls it, monitor.js watches it, and answer.js reads one answer from it.
//   The chats     chat.js is one chat's data, and conversation.js sends, retries and edits. library.js has the open
//                 chats and saves them in database.js. drafts.js keeps unsent text in storage.js.
//   The screen    Each of the other scripts draws the part that it is named after.

import { startChatList } from "./chat_list.js";
import { startComposer } from "./composer.js";
import { byId } from "./dom.js";
import { startLayout } from "./layout.js";
import { startLibrary } from "./library.js";
import { startLogin } from "./login.js";
import { startMonitor } from "./monitor.js";
import { startPanel } from "./panel.js";
import { startSettings } from "./settings.js";
import { startTranscript } from "./transcript.js";

byId("not-started").remove();
startLayout();
startTranscript();
startComposer();
startChatList();
startSettings();
startPanel();
startLogin();
startLibrary();
startMonitor();
