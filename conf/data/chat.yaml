name: chat
