package dev.statestore.hook;

import static dev.statestore.hook.Reflection.callMethod;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.util.List;
import org.junit.jupiter.api.Test;

final class ReflectionTest {
    private static class Parent {
        private final Object value = "initial";

        private String getName() {
            return "parent";
        }
    }

    private static final class Child extends Parent {}

    private record Overloads() {
        String formatValue(String value) {
            return "string";
        }

        String formatValue(long value) {
            return "long";
        }

        String formatValue(long value, int width) {
            return "long and width";
        }
    }

    @Test
    void callsPrivateMethodOfSuperclass() throws Exception {
        assertEquals("parent", callMethod(new Child(), "getName"));
    }

    @Test
    void callsStaticMethodOfClass() throws Exception {
        assertEquals(List.of(), callMethod(List.class, "of"));
    }

    @Test
    void selectsOverloadByArgumentCountAndFirstType() throws Exception {
        assertThrows(NoSuchMethodException.class, () -> callMethod(new Overloads(), "formatValue", 1.0));
        assertThrows(NoSuchMethodException.class, () -> callMethod(new Overloads(), "formatValue", "text", 1));
        assertEquals("long", callMethod(new Overloads(), "formatValue", 1L));
    }

    @Test
    void setsFinalFieldOfSuperclass() throws Exception {
        Child child = new Child();
        Reflection.setField(child, "value", "changed");
        assertEquals("changed", Reflection.getField(child, "value"));
    }
}
