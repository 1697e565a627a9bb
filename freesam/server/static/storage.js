// What survives a reload: each image's objects, each tab's image, and the file that was opened last.

function files(mode, use) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("freesam");
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    opening.onerror = () => reject(opening.error);
    opening.onsuccess = () => {
      const transaction = opening.result.transaction("files", mode);
      const request = use(transaction.objectStore("files"));
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
      opening.result.close(); // once the transaction ends
    };
  });
}

export const saveFile = (id, file) => files("readwrite", (store) => store.put({ id, file }, "last"));

export async function savedFile(id) {
  const last = await files("readonly", (store) => store.get("last"));
  return last?.id === id ? last.file : null;
}

// Without facts, the tab shows the sample.
export const saveTab = (facts) => (sessionStorage.picture = JSON.stringify(facts));
export const savedTab = () => JSON.parse(sessionStorage.picture ?? "null");

export function saveObjects(id, state) {
  if (state.objects.length) localStorage.setItem(`freesam ${id}`, JSON.stringify(state));
  else localStorage.removeItem(`freesam ${id}`);
}

export const savedObjects = (id) => JSON.parse(localStorage.getItem(`freesam ${id}`));
