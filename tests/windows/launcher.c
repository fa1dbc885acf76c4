// Starts a program as Node.js or PowerShell does, with Windows's own pipes for its input and its output.
//
//     launcher MILLISECONDS TEXT PROGRAM ARGUMENTS…
//
// It writes TEXT after that time and closes the input. With a time of -1 it leaves the input open and silent. It passes
// the output on until that ends, and exits as the program did.

#include <windows.h>

#include <stdio.h>
#include <stdlib.h>

int wmain(int count, wchar_t **arguments) {
    static wchar_t line[32768];
    for (int index = 3; index < count; index++) wcscat(wcscat(wcscat(line, L"\""), arguments[index]), L"\" ");

    HANDLE input, output;
    SECURITY_ATTRIBUTES inherited = {.nLength = sizeof inherited, .bInheritHandle = TRUE};
    STARTUPINFOW start = {.cb = sizeof start, .dwFlags = STARTF_USESTDHANDLES};
    start.hStdError = GetStdHandle(STD_ERROR_HANDLE);
    CreatePipe(&start.hStdInput, &input, &inherited, 0);
    CreatePipe(&output, &start.hStdOutput, &inherited, 0);
    SetHandleInformation(input, HANDLE_FLAG_INHERIT, 0);
    SetHandleInformation(output, HANDLE_FLAG_INHERIT, 0);
    SetHandleInformation(GetStdHandle(STD_OUTPUT_HANDLE), HANDLE_FLAG_INHERIT, 0);
    PROCESS_INFORMATION child;
    if (!CreateProcessW(NULL, line, NULL, NULL, TRUE, 0, NULL, NULL, &start, &child)) return 99;
    CloseHandle(start.hStdInput);
    CloseHandle(start.hStdOutput);

    char bytes[4096];
    DWORD done, status;
    int delay = _wtoi(arguments[1]);
    if (delay >= 0) {
        Sleep(delay);
        WriteFile(input, bytes, snprintf(bytes, sizeof bytes, "%ls", arguments[2]), &done, NULL);
        CloseHandle(input);
    }
    while (ReadFile(output, bytes, sizeof bytes, &done, NULL)) {
        WriteFile(GetStdHandle(STD_OUTPUT_HANDLE), bytes, done, &done, NULL);
    }
    WaitForSingleObject(child.hProcess, INFINITE);
    GetExitCodeProcess(child.hProcess, &status);
    return status;
}
