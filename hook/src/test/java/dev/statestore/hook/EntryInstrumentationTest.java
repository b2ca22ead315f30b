package dev.statestore.hook;

import static dev.statestore.hook.Rewriter.OBJECT;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.InputStream;
import java.util.ArrayList;
import java.util.List;
import java.util.function.BiConsumer;
import org.junit.jupiter.api.Test;
import org.objectweb.asm.Type;

/** Runs the code that {@link Rewriter#instrumentEntries} generates for each return type of a hook method. */
final class EntryInstrumentationTest {
    public static final class Target implements BiConsumer<String, List<String>> {
        @Override
        public void accept(String value, List<String> events) {
            // A loop at offset 0 makes the method begin with a stack map frame.
            do {
                events.add(value);
            } while (events.isEmpty());
        }
    }

    public static final class Hook {
        @SuppressWarnings("unchecked")
        public static void recordCall(Object value, Object events) {
            ((List<String>) events).add("hook saw " + value);
        }

        public static Object replaceValue(Object value, Object events) {
            return "replaced " + value;
        }

        public static boolean shouldSkip(Object value, Object events) {
            return value.equals("skip");
        }
    }

    @SuppressWarnings("unchecked")
    private static List<String> runTarget(String hookMethod, String returnType, String value) throws Exception {
        byte[] bytecode;
        try (InputStream input = Target.class.getResourceAsStream("EntryInstrumentationTest$Target.class")) {
            bytecode = Rewriter.instrumentEntries("accept(Ljava/lang/String;", input.readAllBytes(),
                    Type.getInternalName(Hook.class), hookMethod, "(" + OBJECT + OBJECT + ")" + returnType, 1, 2);
        }
        Class<?> type = new ClassLoader(Target.class.getClassLoader()) {
            Class<?> defineTarget() {
                return defineClass(null, bytecode, 0, bytecode.length);
            }
        }.defineTarget();
        List<String> events = new ArrayList<>();
        ((BiConsumer<String, List<String>>) type.getConstructor().newInstance()).accept(value, events);
        return events;
    }

    @Test
    void voidHookRunsBeforeMethod() throws Exception {
        assertEquals(List.of("hook saw a", "a"), runTarget("recordCall", "V", "a"));
    }

    @Test
    void returnedObjectReplacesFirstVariable() throws Exception {
        assertEquals(List.of("replaced a"), runTarget("replaceValue", OBJECT, "a"));
    }

    @Test
    void returnedTrueSkipsMethod() throws Exception {
        assertEquals(List.of(), runTarget("shouldSkip", "Z", "skip"));
        assertEquals(List.of("a"), runTarget("shouldSkip", "Z", "a"));
    }
}
