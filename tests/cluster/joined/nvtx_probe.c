/* An NVTX injection library that appends each range's name to the file that ORCH_NVTX_LOG names. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef void (*Function)(void);
typedef struct { size_t size; int (*table_of)(int module, Function ***table, unsigned *count); } Callbacks;
typedef struct { uint16_t version, size; uint32_t category, colour_type, colour, payload_type, reserved;
                 uint64_t payload; int32_t message_type; const char *message; } Attributes;
enum { CALLBACK_TABLE = 1, CORE2 = 5, START = 2, END = 3, PUSH = 4, POP = 5, REGISTER = 10, CREATE = 12 };

static void note(const char *what, const char *name) {
  FILE *log = fopen(getenv("ORCH_NVTX_LOG"), "a");
  fprintf(log, "%s %s\n", what, name);
  fclose(log);
}
static uint64_t open_range(void *domain, const Attributes *range) { note("open", range->message); return 1; }
static int close_range(void *domain) { note("close", ""); return 0; }
static void *register_string(void *domain, const char *text) { return strdup(text); }
static void *create_domain(const char *name) { return strdup(name); }

int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t)) {
  Function **table;
  unsigned count;
  if (!((const Callbacks *)export_table(CALLBACK_TABLE))->table_of(CORE2, &table, &count)) return 0;
  *table[START] = *table[PUSH] = (Function)open_range;
  *table[END] = *table[POP] = (Function)close_range;
  *table[REGISTER] = (Function)register_string;
  *table[CREATE] = (Function)create_domain;
  return 1;
}
