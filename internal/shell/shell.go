// Package shell reads the short scripts with which units and pods start a program. It runs nothing.
package shell

import (
	"os"
	"strings"
	"unicode"
)

// Commands returns the words of each simple command in a script, without quotes, comments and redirections. It replaces
// the variables that vars has, even in single quotes. Other variables, and command substitutions, stay in the words.
func Commands(script string, vars map[string]string) [][]string {
	script = os.Expand(script, func(name string) string {
		if value, ok := vars[name]; ok {
			return value
		}
		return "$" + name
	})
	var s scanner
	for _, r := range script + "\n" {
		s.next(r)
	}
	return s.commands
}

type scanner struct {
	commands [][]string
	words    []string
	word     []rune
	quote    rune
	// inWord is true even of an empty word in quotes. redirected means that the next word to end is a file's name.
	inWord, redirected, escaped, inComment bool
}

func (s *scanner) next(r rune) {
	switch {
	case s.inComment && r != '\n':
	case s.escaped:
		if s.escaped = false; r != '\n' {
			s.add(r)
		}
	case r == '\\' && s.quote != '\'':
		s.escaped = true
	case s.quote != 0 && r == s.quote:
		s.quote = 0
	case s.quote != 0:
		s.add(r)
	case r == '"' || r == '\'':
		s.quote, s.inWord = r, true
	case r == '#' && !s.inWord:
		s.inComment = true
	case r == '<' || r == '>':
		if len(s.word) == 1 && unicode.IsDigit(s.word[0]) {
			s.inWord = false // it is a file descriptor
		}
		s.endWord()
		s.redirected = true
	case r == '&' && s.redirected && !s.inWord: // as in 2>&1
	case strings.ContainsRune(";&|\n", r):
		if s.endWord(); len(s.words) > 0 {
			s.commands = append(s.commands, s.words)
		}
		s.words, s.inComment = nil, false
	case unicode.IsSpace(r):
		s.endWord()
	default:
		s.add(r)
	}
}

func (s *scanner) add(r rune) { s.word, s.inWord = append(s.word, r), true }

func (s *scanner) endWord() {
	if s.inWord && !s.redirected {
		s.words = append(s.words, string(s.word))
	}
	s.word, s.inWord, s.redirected = nil, false, s.redirected && !s.inWord
}
