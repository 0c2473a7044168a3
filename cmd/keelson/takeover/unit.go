package takeover

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"
	"unicode"

	"keelson/internal/textfile"
)

const (
	unitName = "kubelet.service"
	// dropInFile is read last, even after the override.conf of "systemctl edit". No package owns it.
	dropInFile  = "/etc/systemd/system/" + unitName + ".d/zz-keelson.conf"
	maxFileSize = 1 << 20
)

// A unit is how systemd starts the kubelet, apart from Keelson's drop-in.
type unit struct {
	program string
	// arguments is the rest of ExecStart, as it is written.
	arguments        string
	workingDir       string
	environment      []string
	environmentFiles []string
}

// parseUnit reads the output of "systemctl cat", where a comment names each file.
func parseUnit(text string) (*unit, error) {
	u := &unit{workingDir: "/"}
	var section, pending string
	var ours bool
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(strings.TrimPrefix(line, "\ufeff"))
		if path, ok := strings.CutPrefix(line, "# /"); ok && (strings.HasSuffix(path, ".service") || strings.Contains(path, "service.d/")) {
			ours = filepath.Base(path) == filepath.Base(dropInFile)
		}
		if ours || strings.HasPrefix(line, "#") || strings.HasPrefix(line, ";") {
			continue
		}
		if start, continues := strings.CutSuffix(line, `\`); continues {
			pending += start + " "
			continue
		}
		if line, pending = pending+line, ""; strings.HasPrefix(line, "[") {
			section = line
		} else if key, value, ok := strings.Cut(line, "="); ok && section == "[Service]" {
			u.set(strings.TrimSpace(key), strings.TrimSpace(value))
		}
	}
	if filepath.Base(u.program) != "kubelet" || strings.ContainsAny(u.program[:1], "@:") {
		return nil, fmt.Errorf("the ExecStart of %s runs %q, and not a kubelet itself", unitName, u.program)
	}
	return u, nil
}

func (u *unit) set(key, value string) {
	// An empty value clears a list.
	extend := func(list []string, more ...string) []string {
		if value == "" {
			return nil
		}
		return append(list, more...)
	}
	switch key {
	case "ExecStart":
		end := strings.IndexFunc(value+" ", unicode.IsSpace)
		u.program, u.arguments = strings.Trim(value[:end], `-+!"'`), strings.TrimSpace(value[end:])
	case "WorkingDirectory":
		u.workingDir = filepath.Join("/", strings.TrimPrefix(value, "-"))
	case "Environment":
		u.environment = extend(u.environment, words(value)...)
	case "EnvironmentFile":
		u.environmentFiles = extend(u.environmentFiles, value)
	}
}

// args returns the arguments that the next start would have.
func (u *unit) args() ([]string, error) {
	values := map[string]string{}
	for _, assignment := range u.environment {
		name, value, _ := strings.Cut(assignment, "=")
		values[name] = value
	}
	for _, file := range u.environmentFiles {
		path, optional := strings.CutPrefix(file, "-")
		text, err := textfile.Read(path, maxFileSize)
		if err != nil && (!optional || !errors.Is(err, fs.ErrNotExist)) {
			return nil, fmt.Errorf("EnvironmentFile of %s: %w", unitName, err)
		}
		readEnvironment(string(text), values)
	}
	braced := regexp.MustCompile(`\$\$|\$\{\w+\}`)
	var args []string
	for _, word := range words(u.arguments) {
		if name, ok := strings.CutPrefix(word, "$"); ok && !strings.ContainsAny(name, "{$") {
			args = append(args, words(values[name])...)
			continue
		}
		args = append(args, braced.ReplaceAllStringFunc(word, func(reference string) string {
			if reference == "$$" {
				return "$"
			}
			return values[strings.Trim(reference, "${}")]
		}))
	}
	return args, nil
}

// readEnvironment adds a file's assignments. A quoted value may span lines.
func readEnvironment(text string, values map[string]string) {
	text = strings.NewReplacer("\\\r\n", "", "\\\n", "", "\r\n", "\n").Replace(text)
	assignment := regexp.MustCompile(`(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|(.*))`)
	unescape := strings.NewReplacer(`\"`, `"`, `\\`, `\`, `\$`, `$`)
	for _, match := range assignment.FindAllStringSubmatch(text, -1) {
		values[match[1]] = unescape.Replace(match[2]) + match[3] + strings.TrimSpace(match[4])
	}
}

// words splits at white space outside quotes, and removes the quotes.
func words(text string) (all []string) {
	var word strings.Builder
	var quote rune
	var begun, escaped bool
	for _, r := range text + " " {
		switch {
		case escaped:
			word.WriteRune(r)
			escaped = false
		case r == '\\':
			begun, escaped = true, true
		case quote != 0 && r == quote:
			quote = 0
		case quote == 0 && (r == '"' || r == '\''):
			begun, quote = true, r
		case quote != 0 || !unicode.IsSpace(r):
			word.WriteRune(r)
			begun = true
		case begun:
			all, begun = append(all, word.String()), false
			word.Reset()
		}
	}
	return all
}

// dropIn returns the drop-in that runs Keelson with the unit's own arguments and environment. If the program has been
// removed, ExecStartPre runs "uninstall" from the backup. That needs a unit of its own, since it restarts this one.
func (u *unit) dropIn(program, backup string, more ...string) string {
	return `# Written by "keelson install", and removed by "keelson uninstall".
[Unit]
After=containerd.service crio.service dbus.service systemd-logind.service

[Service]
Type=notify
ExecStartPre=-/bin/sh -c 'test -x ` + program + ` || systemd-run --no-block --collect --unit=keelson-uninstall ` + backup + ` uninstall --timeout=1h'
ExecStart=
ExecStart=` + strings.Join(append([]string{program, u.arguments}, more...), " ") + `
Restart=always
RestartSec=2
WatchdogSec=60
TimeoutAbortSec=10
KillMode=process
`
}

// uninstallDropIn restores the stock ExecStart. It keeps KillMode, so that stopping Keelson does not kill the mount
// helpers of running pods.
const uninstallDropIn = `# Left by an unfinished "keelson uninstall". Run that again.
[Service]
KillMode=process
`
