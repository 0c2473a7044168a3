// Package secret removes secret values from text that others may
// read: the errors of mounts, and the reports of `keelson why`.
package secret

import (
	"regexp"
	"slices"
	"strings"
	"sync"
)

// minLength is the length of the shortest secret that is redacted. A shorter one would match inside ordinary
// words, and the gaps would reveal it.
const minLength = 4

// jwt matches a service account token. It is found by its form, since one that was replaced may still be valid.
var jwt = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`eyJ[\w-]+\.eyJ[\w-]+(\.[\w-]*)?`) })

// Redact replaces secrets and tokens in a message with "[secret]".
func Redact(message string, secrets []string) string { return Redactor(secrets, minLength)(message) }

// Redactor returns a function that does what Redact does, for many messages and for secrets of at least minLength bytes.
// Each line of a secret is also redacted alone, because logs are shown line by line.
func Redactor[T string | []byte](secrets []T, minLength int) func(message string) string {
	var values []string
	for _, secret := range secrets {
		for _, value := range append(strings.Split(string(secret), "\n"), string(secret)) {
			if value = strings.TrimSpace(value); len(value) >= minLength {
				values = append(values, value)
			}
		}
	}
	// The longest goes first, since it may contain another.
	slices.SortStableFunc(values, func(a, b string) int { return len(b) - len(a) })
	values = slices.Compact(values)
	return func(message string) string {
		for _, value := range values {
			message = strings.ReplaceAll(message, value, "[secret]")
		}
		if strings.Contains(message, "eyJ") {
			message = jwt().ReplaceAllString(message, "[secret]")
		}
		return message
	}
}

// option matches a secret's name and its value. CIFS also takes user=name%password, and doubles a comma in a password.
var option = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?i)(?:(?:pass(?:word|wd|phrase)?\d?|pwd|secret|token|key)[= ]+|user(?:name)?=[^,%]*%)("[^"]*"|(?:[^,]|,,)+)`)
})

// InOptions returns the secrets in mount options. Other options stay readable, since a mount often fails over one.
func InOptions(options []string) (secrets []string) {
	for _, text := range options {
		for _, match := range option().FindAllStringSubmatch(text, -1) {
			value := strings.Trim(match[1], `"'`)
			// Options of a FUSE program may be several words of a command line.
			word, _, _ := strings.Cut(value, " ")
			if secrets = append(secrets, value, word, strings.ReplaceAll(value, ",,", ",")); len(word) < minLength {
				secrets = append(secrets, match[0])
			}
		}
	}
	return secrets
}

// Split cuts mount options before the first that holds a secret. Their order is kept, because a later one overrides an earlier.
func Split(options []string) (open, sensitive []string) {
	if i := slices.IndexFunc(options, option().MatchString); i >= 0 {
		return options[:i:i], options[i:]
	}
	return options, nil
}
