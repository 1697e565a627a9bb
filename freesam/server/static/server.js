// Requests to the server, with the token if it asks for one.

let login = null;

function askForToken() {
  const [dialog, field] = ["login", "token"].map((id) => document.getElementById(id));
  login ??= new Promise((resolve) => {
    field.value = "";
    dialog.showModal();
    dialog.onclose = () => {
      if (field.validity.valid) sessionStorage.token = field.value.trim();
      login = null;
      resolve();
    };
  });
  return login;
}

// A GET, or with a body a POST: of a Blob as it is, and of anything else as JSON.
export async function call(path, body) {
  const { token } = sessionStorage;
  const options = { headers: token ? { Authorization: `Bearer ${token}` } : {} };
  if (body) {
    const isFile = body instanceof Blob;
    options.headers["Content-Type"] = isFile ? "application/octet-stream" : "application/json";
    Object.assign(options, { method: "POST", body: isFile ? body : JSON.stringify(body) });
  }
  const response = await fetch(path, options).catch(() => {
    throw new Error("no answer from the server: is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (token === sessionStorage.token) await askForToken();
    return call(path, body);
  }
  const answer = await response.json().catch(() => ({}));
  const message = answer.error ?? `the server answered ${response.status} ${response.statusText}`;
  throw Object.assign(new Error(message), { status: response.status });
}
